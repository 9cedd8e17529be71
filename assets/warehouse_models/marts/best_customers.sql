-- The three customers who have spent the most in each city.
select city, customer_id, sum(euros) as spent, rank() over (partition by city order by spent desc) as place
from paid_orders
group by city, customer_id
qualify place <= 3
order by city, place, customer_id
