"""Settings as users write them: YAML, the Zoo's files, and advice on both. It imports no MindSpore."""
