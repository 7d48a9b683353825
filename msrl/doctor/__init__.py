"""The checks of devices, environments and compiled updates."""
