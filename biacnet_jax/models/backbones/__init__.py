"""The Backbone interface (`base`), and one module per backbone family."""
