"""Many assays of molecules from one network."""
