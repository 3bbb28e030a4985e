"""From a live model, a saved ExportedProgram or a factory to a Graph."""
