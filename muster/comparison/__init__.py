"""Tests whether runs, or groups of runs, really differ. It reads only their folders."""
