"""What `pinfold doctor` tries, and what it has to say of a policy."""
