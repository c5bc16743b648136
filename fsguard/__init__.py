"""The file and program half of pinfold: path and command rules, and the walls that hold them."""
