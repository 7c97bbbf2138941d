-- Other nodes find a step's transaction by this name, to end it once its run is over.
SELECT set_config('application_name', $1::text, true)
