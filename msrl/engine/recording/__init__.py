"""Runs a method once in real Python, and records its tensor operators. Only the recording is compiled.

| Module | Job |
|---|---|
| `recorder`, `operators`, `indexing`, `gradients` | What tensors hold, and the operators on them |
| `rewriting`, `exits`, `flow`, `branches`, `loops`, `joins` | Control flow that a tensor decides |
| `watch`, `lines`, `guards` | The attributes and globals that the code reads and changes |
| `numbers`, `stdlib` | Python's numbers that a tensor decides, and its logging and reflection |
| `tape`, `source` | The recording, and its text for MindSpore |
| `session` | One call, from its arguments to its results |
"""
