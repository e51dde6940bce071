"""What the coordinator does for analysts, whose requests the hub passes on."""
