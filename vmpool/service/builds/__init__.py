"""Makes the templates and volumes of tenants."""
