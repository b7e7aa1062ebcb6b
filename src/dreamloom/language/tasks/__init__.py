"""Text tasks for the language agent. A reply is only ever matched against patterns, and never executed."""
