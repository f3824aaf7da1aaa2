-- Null unless the outcome is 'refused'. An earlier refusal has them only in its notice, in `receipts`.
ALTER TABLE counterfoil.inbox ADD refusal_code text, ADD refusal_reason text;
