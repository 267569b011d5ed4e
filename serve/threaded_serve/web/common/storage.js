// What the browser keeps. It may be told to keep nothing, and the page must work then too.

const NAME = "threaded-engine";

/** A small value in "localStorage" or "sessionStorage". Setting it to null removes it. */
export function kept(area, name) {
  const key = `${NAME}.${name}`;
  return {
    get: () => unlessRefused(() => JSON.parse(window[area].getItem(key))),
    set: (value) =>
      unlessRefused(() =>
        value === null ? window[area].removeItem(key) : window[area].setItem(key, JSON.stringify(value)),
      ),
  };
}

function unlessRefused(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/** A value that may outgrow those areas, as images do. Both calls reject if the browser refuses. */
export function keptLarge(name) {
  let opening;
  async function transact(mode, action) {
    const transaction = (await (opening ??= openDatabase())).transaction(NAME, mode);
    const request = action(transaction.objectStore(NAME));
    transaction.commit();
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }
  return {
    get: () => transact("readonly", (store) => store.get(name)),
    set: (value) => transact("readwrite", (store) => store.put(value, name)),
  };
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME);
    request.onupgradeneeded = () => request.result.createObjectStore(NAME);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
