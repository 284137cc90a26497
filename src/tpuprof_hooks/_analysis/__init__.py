"""From a saved capture to a Summary. Pure: it needs no framework and no running job."""
