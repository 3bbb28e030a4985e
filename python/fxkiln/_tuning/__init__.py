"""Times the candidate plans of a module's kernels on a device, and keeps those that are right and faster."""
