"""What a model folder holds, as far as every service needs to know."""
