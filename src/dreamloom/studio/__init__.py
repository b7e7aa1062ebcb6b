"""The page on which people play inside a model. docs/play.md describes it."""
