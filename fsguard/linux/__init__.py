"""The Linux wall (namespaces, Landlock, seccomp) and its gate."""
