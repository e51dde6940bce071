"""The checks that keep a sum from coming down to a few patients or one silo."""
