"""What a sweep's folder holds, and how it is read back."""
