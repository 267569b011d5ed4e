"""A stand-in for the `select` module of macOS. As there, only what has been opened is heard of."""

import os
import select
import stat
from types import SimpleNamespace

KQ_FILTER_READ, KQ_FILTER_VNODE, KQ_EV_ADD, KQ_EV_CLEAR = -1, -4, 1, 32
KQ_NOTE_DELETE, KQ_NOTE_WRITE, KQ_NOTE_ATTRIB, KQ_NOTE_RENAME = 1, 2, 8, 32
opened = set()  # inodes


def kevent(ident, kind, flags=KQ_EV_ADD, notes=0):
    return SimpleNamespace(ident=ident, kind=kind)


def _version(event):
    status = os.fstat(event.ident)
    # Times move in ticks of milliseconds, so two changes to a folder may share one.
    entries = os.scandir(event.ident) if stat.S_ISDIR(status.st_mode) else ()
    return status.st_ctime_ns, status.st_nlink, status.st_size, {(e.name, e.inode()) for e in entries}


class kqueue:
    def control(self, changes, most):
        if changes:
            self.pipes = [event for event in changes if event.kind == KQ_FILTER_READ]
            self.files = [(event, _version(event)) for event in changes if event.kind == KQ_FILTER_VNODE]
            opened.update(os.fstat(event.ident).st_ino for event, _ in self.files)
        while most:
            if select.select([event.ident for event in self.pipes], [], [], 0.02)[0]:
                return self.pipes
            if changed := [event for event, version in self.files if _version(event) != version]:
                return changed
        return []

    def close(self):
        pass
