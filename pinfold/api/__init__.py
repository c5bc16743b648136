"""`pinfold.Sandbox`. The wall forks, so it lives in a process of its own, away from the host's threads."""
