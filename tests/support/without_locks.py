"""Runs a command, as root, for which every attempt to lock a file fails with ENOLCK ("No locks available").

    python tests/support/without_locks.py COMMAND...

bindfs can pass its users' locks on to the files behind it. Run like this, it passes the refusal back, as NFS does
when it has no lock service.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

FLOCK, FCNTL = {"x86_64": (73, 72), "aarch64": (32, 25)}[platform.machine()]
LOCK_COMMANDS = (fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_GETLK, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
# The rest of these numbers are explained in seccomp(2).
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
CALL_NUMBER, SECOND_ARGUMENT = 0, 24
ALLOW, REFUSE = 0x7FFF0000, 0x50000 | errno.ENOLCK


def instruction(code, value, skip_if_equal=0, skip_otherwise=0):
    return struct.pack("HBBI", code, skip_if_equal, skip_otherwise, value)


def refuse_if(value):
    return [instruction(JUMP_IF_EQUAL, value, skip_otherwise=1), instruction(RETURN, REFUSE)]


def refuse_locks():
    program = [instruction(LOAD, CALL_NUMBER), *refuse_if(FLOCK)]
    program += [instruction(JUMP_IF_EQUAL, FCNTL, skip_if_equal=1), instruction(RETURN, ALLOW)]
    program += [instruction(LOAD, SECOND_ARGUMENT)]
    for command in LOCK_COMMANDS:
        program += refuse_if(command)
    program += [instruction(RETURN, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0):
        raise OSError(ctypes.get_errno(), "seccomp")


if __name__ == "__main__":
    refuse_locks()
    os.execvp(sys.argv[1], sys.argv[1:])
