-- The orders that were paid, with their city and their amount in euros.
select order_id, day, customer_id, city, is_gift, cents * 0.01 as euros
from orders
join shops using (shop_id)
where lower(status) = 'paid'
