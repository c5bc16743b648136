"""System call numbers on x86-64 and arm64. None marks an old call that arm64 never had."""

from typing import NamedTuple

_TABLE: dict[str, tuple[int, int | None]] = {
    "open": (2, None),
    "close": (3, 57),
    "ioctl": (16, 29),
    "socket": (41, 198),
    "connect": (42, 203),
    "bind": (49, 200),
    "socketpair": (53, 199),
    "clone": (56, 220),
    "execve": (59, 221),
    "truncate": (76, 45),
    "rename": (82, None),
    "mkdir": (83, None),
    "rmdir": (84, None),
    "creat": (85, None),
    "link": (86, None),
    "unlink": (87, None),
    "symlink": (88, None),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "syslog": (103, 116),
    "capset": (126, 91),
    "utime": (132, None),
    "mknod": (133, None),
    "uselib": (134, None),
    "setpriority": (141, 140),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "chroot": (161, 51),
    "mount": (165, 40),
    "umount2": (166, 39),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "utimes": (235, None),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ioprio_set": (251, 30),
    "openat": (257, 56),
    "mkdirat": (258, 34),
    "mknodat": (259, 33),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "unlinkat": (263, 35),
    "renameat": (264, 38),
    "linkat": (265, 37),
    "symlinkat": (266, 36),
    "fchmodat": (268, 53),
    "unshare": (272, 97),
    "utimensat": (280, 88),
    "perf_event_open": (298, 241),
    "fanotify_init": (300, 262),
    "open_by_handle_at": (304, 265),
    "setns": (308, 268),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "bpf": (321, 280),
    "execveat": (322, 281),
    "userfaultfd": (323, 282),
}

# Since Linux 5.1 a new call has one number everywhere.
_COMMON = {
    "io_uring_setup": 425,
    "io_uring_enter": 426,
    "io_uring_register": 427,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsmount": 432,
    "fspick": 433,
    "clone3": 435,
    "openat2": 437,
    "pidfd_getfd": 438,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "fchmodat2": 452,
}

# setxattrat (Linux 6.13). It and some later calls change attributes by ways that the gate does not
# know, so the filter answers for all of them as an older kernel would.
FIRST_UNKNOWN = 463


class Architecture(NamedTuple):
    audit_code: int
    numbers: dict[str, int]


def _numbers(column: int) -> dict[str, int]:
    return _COMMON | {name: number for name, row in _TABLE.items() if (number := row[column]) is not None}


ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, _numbers(0)),
    "aarch64": Architecture(0xC00000B7, _numbers(1)),
}
