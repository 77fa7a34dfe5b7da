"""Run `skytally` with injected faults. The first argument is a control file, to which a test writes one of:

full | read-only | stall | hang    make every fsync fail, take 2 s, or block
clock SECONDS                      offset the wall clock by SECONDS
kill NAME                          raise an uncaught exception in the thread whose name starts with NAME
"""

import ctypes
import errno
import os
import sys
import threading
import time
from pathlib import Path

from skytally.cli.main import main

ERROR_NUMBERS = {"full": errno.ENOSPC, "read-only": errno.EROFS}
control_path = Path(sys.argv.pop(1))
real_fsync, real_time = os.fsync, vars(time)["time"]


class InjectedFault(BaseException):
    """Terminates a thread: `except Exception` does not catch it."""


def read_fault():
    fault, _, argument = control_path.read_text().partition(" ")
    return fault, argument


def fsync_with_fault(descriptor):
    fault, _ = read_fault()
    if fault in ERROR_NUMBERS:
        raise OSError(ERROR_NUMBERS[fault], os.strerror(ERROR_NUMBERS[fault]))
    time.sleep(2 * (fault == "stall"))
    while read_fault()[0] == "hang":
        time.sleep(0.02)
    real_fsync(descriptor)


def get_offset_time():
    fault, offset_s = read_fault()
    return real_time() + (float(offset_s) if fault == "clock" else 0)


def kill_thread_on_request():
    while read_fault()[0] != "kill":
        time.sleep(0.05)
    matching_threads = [thread for thread in threading.enumerate() if thread.name.startswith(read_fault()[1])]
    target = min(matching_threads, key=lambda thread: len(thread.name))
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(target.ident), ctypes.py_object(InjectedFault))


os.fsync = os.fdatasync = fsync_with_fault
vars(time)["time"] = get_offset_time
threading.Thread(target=kill_thread_on_request, daemon=True).start()
main()
