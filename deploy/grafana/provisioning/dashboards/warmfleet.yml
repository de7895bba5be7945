apiVersion: 1
providers:
  - name: warmfleet
    folder: warmfleet
    type: file
    options:
      path: /etc/warmfleet/dashboards
