"""What is still miscalibrated, its likely remedy, and the verdict in words."""
