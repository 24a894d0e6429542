"""Which configurations to try, to stop and to choose. All use of Optuna is here."""
