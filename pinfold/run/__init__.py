"""The life of a run: the wall, the proxy, questions and the log, joined."""
