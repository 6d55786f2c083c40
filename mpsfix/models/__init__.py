"""What mpsfix knows about models and their trainers, and the patches through which it sees their calls."""
