"""Reading a cell as a study declares it."""
