"""Tables, numbers and the page shell that all commands share."""
