"""The leak forecast.

At a few steps the `watcher` has `walk` measure what each variable holds. `trend` decides what grows, `source`
finds the line, and `forecast` says it. Nothing is hooked or traced, so nothing is left to undo.
"""
