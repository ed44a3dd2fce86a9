"""What one forward pass gives a validator: the flow signatures, and the channels beside them."""
