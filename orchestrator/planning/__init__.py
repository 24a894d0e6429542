"""From what a user asks for to a checked plan. Every mistake is found here, before work starts."""
