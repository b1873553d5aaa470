"""Methods whose model changes as they learn: its architecture, or its classes."""
