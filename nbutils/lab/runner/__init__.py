"""Runs notebooks headless: plan the runs, execute each in its own process, write the report."""
