"""Finding a Vulkan driver, and what IREE needs to use it well."""
