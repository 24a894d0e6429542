"""Copies runs and models to MLflow. All use of MLflow is here."""
