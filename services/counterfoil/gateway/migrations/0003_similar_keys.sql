-- Keys with one normal form differ only by letter case or by zeros that a spreadsheet drops.
-- It must return the same as `normalize_key` in key_lookup.py.
CREATE FUNCTION gateway.normalize_key(key text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN regexp_replace(
    CASE WHEN key COLLATE "C" ~ '^[0-9]+[.,][0-9]*[1-9]0+$' THEN rtrim(key, '0') ELSE lower(key COLLATE "C") END,
    '(?<![0-9])0+(?=[0-9])', '', 'g'
);

-- A key that is in normal form is found by its intent's id, so accepting it writes no entry here.
CREATE INDEX intents_by_normalized_key ON gateway.intents (tenant, (gateway.normalize_key(operation) COLLATE "C"))
WHERE operation <> gateway.normalize_key(operation);
