"""Objectives and solvers."""
