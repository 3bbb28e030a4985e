"""Works out the types that a dump omits."""
