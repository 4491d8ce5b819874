# Measures how much an image-level split inflates the metrics.
Split by group: {data.split_by: group}
Split by image: {data.split_by: image}
