"""Process setup, device selection and progress reporting."""
