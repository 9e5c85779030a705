"""What each command writes. A module to each, so that a command loads only its own."""
