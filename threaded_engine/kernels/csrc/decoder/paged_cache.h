// One sequence's keys and values for the fused decoder. A copy shares its pages until it writes.
#pragma once

#include <cstring>
#include <vector>

#include "base/memory.h"

namespace te {

class PagedCache {
 public:
  explicit PagedCache(size_t page_bytes) : page_bytes_(page_bytes) {}

  long length() const { return length_; }
  size_t page_bytes() const { return page_bytes_; }
  size_t bytes() const { return pages_.size() * page_bytes_; }

  std::vector<std::pair<uintptr_t, size_t>> blocks() const {
    std::vector<std::pair<uintptr_t, size_t>> found;
    for (const auto& page : pages_) found.emplace_back(uintptr_t(page->data()), page_bytes_);
    return found;
  }

  void truncate(long length) {
    length_ = std::clamp(length, 0L, length_);
    pages_.resize(ceil_div(length_, kPageTokens));
  }

  // Makes room for `count` more positions, and returns every page.
  std::vector<Half*> extend(long count) {
    if (length_ % kPageTokens && pages_.back().use_count() > 1) {
      auto copy = std::make_shared<Mapping>(page_bytes_);
      std::memcpy(copy->data(), pages_.back()->data(), page_bytes_);
      pages_.back() = std::move(copy);
    }
    while (long(pages_.size()) * kPageTokens < length_ + count) {
      pages_.push_back(std::make_shared<Mapping>(page_bytes_));
    }
    length_ += count;
    std::vector<Half*> addresses;
    for (const auto& page : pages_) addresses.push_back(page->data<Half>());
    return addresses;
  }

 private:
  size_t page_bytes_;
  long length_ = 0;
  std::vector<std::shared_ptr<Mapping>> pages_;
};

}  // namespace te
