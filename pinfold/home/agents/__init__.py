"""Agents' folders in the private home: what goes in from the user's own, and the little that comes back.

`folders.AgentFolders` is the entry point. Settings, skills and plugins only go in (`seeds`). A renewed
sign-in (`renewal`) and this project's sessions (`transcripts`, `opencode`) also come back. A database
inside is opened only by `database_process`.
"""
