"""macOS: Seatbelt is the wall, and an Endpoint Security client the gate. Importable on any platform."""
