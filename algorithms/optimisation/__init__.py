"""Methods that train one global model."""
