"""Checks of GPU code: on a device, through a bundle that carries all it needs, or by inspection."""
