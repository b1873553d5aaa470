"""Methods that share knowledge through outputs and features: distillation and prototypes."""
