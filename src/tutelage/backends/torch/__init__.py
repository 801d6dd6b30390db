"""The backend in plain torch, which runs on any device. The others subclass it."""
