"""The parts of scripts/kill_and_resume.py."""
